"""The daily sweep. It sends lost checks, reports what is unfinished, and deletes what is due.

`rounds` says what is to be done next, as tasks that Step Functions runs side by side: first the
scan of each ledger, then the walk of the bucket, and last each consumer's letters.
"""
