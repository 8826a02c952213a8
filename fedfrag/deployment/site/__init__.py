"""A site's side: connecting, training, and deciding what leaves."""
