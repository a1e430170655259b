"""How commands find and talk to the daemon. Only the standard library, and little of that."""
