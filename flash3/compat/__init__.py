"""The signatures of other libraries, as views of the public functions. See docs/migrating.md."""
