"""What follows a size in a model. Both ways to find out read `kinds.SIZES` and compare with `same_data`.

`family` pairs traces by their data flow and demands even growth, so that a stream holds at lengths never
traced. `template` pairs them by position and allows any growth, as a bucket traces each size that it serves.
A model that JAX can trace symbolically needs neither: `symbols` evaluates its sizes, and `witness` guards it.
`extension` tells `family` where a sequence is only made longer from its own last frames.
"""
