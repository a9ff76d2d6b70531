"""One delivery of one check. This is the code that runs beside a handler."""
