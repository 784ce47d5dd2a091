"""manifest -> plan -> ninja -> variant folder -> wheel. Prebuilt and first-use builds take this one path.

A warm load needs `manifest`, `source` and `workspace`, so this file imports nothing.
"""
