"""Links to bastions: dialling, logging in, supervising and sharing them."""
