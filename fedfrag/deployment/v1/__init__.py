"""Version 1 of the protocol. The modules here are generated from study.proto."""
