"""The config file on disk, beside the config in force."""

from jumpd.config import load
from jumpd.config.files import Stamp, stamp
from jumpd.config.schema import Config
from jumpd.control import paths


class ConfigFile:
    def __init__(self, named: str | None) -> None:
        self.named = named
        # The first look reads the file again, in case it was edited while the daemon started.
        self._seen: tuple[str, Stamp] | None = None
        # What it holds, or else why that can't be used.
        self.config: Config | None = None
        self.error: str | None = None

    def look(self, *, afresh: bool = False) -> bool:
        """Read it if it has changed. True if it was read."""
        path = self.named or paths.default_config()
        seen, self._seen = self._seen, (path, stamp(path))
        if seen == self._seen and not afresh:
            return False
        try:
            self.config, self.error = load.load(self.named), None
        except load.ConfigError as error:
            self.config, self.error = None, str(error)
        return True

    def problem(self, in_force: Config) -> str | None:
        if self.error:
            return f"{self.error} (the daemon keeps its old config)"
        if self.config is not in_force and self.config != in_force:
            return f"{in_force.path} has changed since it was read. Run `jumpd reload`."
        self.config = in_force
        return None
