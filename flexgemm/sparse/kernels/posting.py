"""The last block of a kernel tells the host what all of them found."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from ... import lang
from ...backends.device import SLATE_BYTES
from ...lang import lane_index, shuffle, variable, when
from ...lang.dtypes import i32
from ...lang.isa import memory
from ...lang.isa.threads import WARP
from ...memo import memoised

ARRIVALS = SLATE_BYTES // 4 - 1  # the word of the page that counts the blocks, where the slate has its flag


@attrs.define(eq=False)
class Mail:
    """A `Mailbox`, in words."""

    page: Any
    slate: Any
    length: Any  # of the page: a multiple of 4


def post(mail: Mail) -> None:
    """The page's first words go to the slate, and all of it is left as zeros. Every thread must come here."""
    lane, earlier = lane_index(), variable(0, name="earlier")
    lang.sync_block()
    with when(lang.warp_index() == 0):
        with when(lane == 0):
            earlier[...] = memory.atomic("add", "global", i32, ordered=True)(mail.page.at(ARRIVALS), 1)
        lang.sync_warp()
        with when(shuffle(earlier, 0) == lang.block_count() - 1):
            mail.slate.put(lane, mail.page[lane], lane < ARRIVALS)
            lang.sync_warp()
            for at in lang.loop(lane, mail.length // 4, WARP, name="at"):
                mail.page.write(at, variable(0, shape=(4,), name="zeros"))
            lang.sync_warp()
            with when(lane == 0):
                memory.publish(mail.slate.at(ARRIVALS), 1)


def post_alone(mail: Mail) -> None:
    lang.configure(threads=WARP)
    post(mail)


@memoised
def posting(function: Callable[..., None]) -> Callable[..., None]:
    """The same kernel, with a `Mail` as its first argument."""

    @functools.wraps(function)
    def kernel(mail: Mail, *arguments: Any) -> None:
        function(*arguments)
        post(mail)

    parameters = (y for x in (post, function) for y in inspect.signature(x).parameters.values())
    vars(kernel)["__signature__"] = inspect.Signature(list(parameters))
    return kernel
