"""`regraft serve`. It is a `__main__` so that workers do not import it again when they start."""

from __future__ import annotations

import asyncio
import os
import sys

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from regraft_service.server import app, logs, settings


def main() -> int:
    chosen = settings.parse(sys.argv[1:])
    logs.configure(chosen.log_level)
    try:
        settings.check(chosen)
        asyncio.run(app.serve(chosen))
    except settings.SettingsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
