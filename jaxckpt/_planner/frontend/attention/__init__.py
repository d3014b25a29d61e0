"""Finding attention that is written out, and putting a fused kernel in its place.

It works on the loss before differentiation, so that the kernel brings its own backward pass.
`terms` opens the loss's calls and loops, `views` follows axes through changes of layout, `masks`
proves what a mask hides, `sites` finds the pattern, and `kernel` and `rewrite` replace it.
"""
