"""Real sites, over gRPC or by files."""

import os

# gRPC reads these as it loads.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # its own resolver can disagree with the system's
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log each failed handshake, which we explain ourselves
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # workers are started afresh, never forked
