"""`label`: a page on which a person labels a folder of images, with a model that learns beside them.

`command` starts it. `api` passes the page's requests to a `session`, which saves each action in the `table`. The
`worker` thread extracts features and refits the `head`, and `views` turns its predictions into grids of images.
`words` finds images by the classes' names, or by a search. Boxes and strokes have their own page, in `drawing`.
"""
