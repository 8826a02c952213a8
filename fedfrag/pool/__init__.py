"""The members that the server holds, and how they answer together."""
