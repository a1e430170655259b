"""SSH itself: the transport, the login, host keys, credentials and agents."""

import warnings

# Importing asyncssh warns of cryptography's deprecations.
warnings.filterwarnings("ignore", module="asyncssh")
