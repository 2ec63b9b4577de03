"""The file format of saved results, which docs/saving.md describes.

`files` is the container, `values` writes plain values in it, and `kinds` finds the rule for each of hbcore's objects.
Those rules are in the module named after the object's package. Users' files depend on every name in them.
"""
