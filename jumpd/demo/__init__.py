"""`jumpd demo`: embedded hosts, and the story played on them with the real daemon."""
