"""The page on which boxes are drawn and strokes are painted.

`api` passes the page's requests to the `drawings`, which are a `box_file` or a `mask_folder`, and are saved as a
`guarded_file`. The `worker` thread runs the `proposer` of boxes or the `filler` of masks, on the patches of `frames`.
"""
