"""Typed settings that a job holds, and that the code below it reads.

`None` and "auto" stand for a value that the task or the machine settles later.

The string below a field is its entry in docs/keys.md, so its links start at docs/. Only `make docs` reads it:
pydantic's `use_attribute_docstrings` would parse these files whenever a command starts.
"""
