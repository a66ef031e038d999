"""`python -m placesim`."""

from placesim.cli import main

raise SystemExit(main())
