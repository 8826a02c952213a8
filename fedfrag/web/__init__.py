"""The web page of a served study, and its HTTP API."""
