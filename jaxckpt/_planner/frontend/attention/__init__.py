"""Finding attention that is written out, and putting a fused kernel in its place.

It works on each body of a graph, after differentiation, so it serves any gradient and a step with
none. `values` tells which values are equal, `views` follows axes through changes of layout,
`scores` reads the steps before a softmax, `masks` and `bands` prove what those hide, `polynomials`
proves what is computed after it, `sites` puts these together, and `rewrite` replaces the results.
"""
