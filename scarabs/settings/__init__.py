"""Typed settings that a job holds, and that the code below it reads."""
