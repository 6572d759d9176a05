from sfod_lava.cli import main

raise SystemExit(main())
