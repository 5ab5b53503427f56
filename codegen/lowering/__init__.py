"""An assignment, its formats and its schedule, to kernel IR.

`loops`, `merging` and `zipping` visit entries. `reduction` turns the visits into a result with
known slots, and `appending` into a new pattern. `assembly` and `buckets` convert between formats.
"""
