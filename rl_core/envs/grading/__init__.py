"""The built-in graders, which find a reply's final answer, normalise it and compare it.

Graders: `math`, `multiple_choice` and `dapo_math`. `code` runs a program, and has a package of its own.
Find: `reply`, `claims`, `mentions`, `find_math` and `find_choice`.
Normalise: `spelling`, `units`, `numerals`, `structure` and `references`.
Compare: `compare`, with `formulas` and `arithmetic`.
"""
