from pdgate.cli import main

raise SystemExit(main())
