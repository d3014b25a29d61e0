"""Finding attention that is written out, and putting a fused kernel in its place.

It works on each body of a graph, after differentiation, so it serves any gradient and a step with
none. `views` follows axes through changes of layout, and `readers` walks forward. `scores` reads
the steps before a softmax, `masks` and `bands` prove what those hide, and `layouts` names the axes.
`polynomials` proves what is computed after the softmax. `sites` puts these together, and `rewrite`
replaces the results.
"""
