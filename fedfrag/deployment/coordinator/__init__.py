"""The coordinator's side: the authority, the roster, requests, and the door that replies come through."""
