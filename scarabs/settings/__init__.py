"""Typed settings that a job holds, and that the code below it reads.

`None` and "auto" stand for a value that the task or the machine settles later.
"""
