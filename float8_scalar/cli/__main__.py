from float8_scalar.cli import main

raise SystemExit(main())
