"""The quick check of a matrix that is already compressed along a product's K. The product can run behind it."""

from ..lang import ceil_div
from .kernels.matrices import Csr
from .kernels.screening import STEP, screen
from .ledger import Ledger
from .queue import Queue

BLOCKS_PER_SM = 4


class Screening:
    """Making one launches it."""

    def __init__(self, queue: Queue, x: Csr) -> None:
        blocks = min(ceil_div(max(x.rows + 1, x.entries), STEP), BLOCKS_PER_SM * queue.device.target.sms)
        self.queue, self.ledger = queue, Ledger.taken(queue)
        self.ledger.close(queue, screen, blocks, x, self.ledger.lengths)

    def passes(self) -> bool:
        """Whether the matrix is sound and canonical. It waits for the check alone, and can be asked once."""
        return not any(self.ledger.read(self.queue).lengths)
