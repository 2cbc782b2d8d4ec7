"""The benchmarks: `cases` lists them, `measure` times them, and `suite` hands the times to asv."""
