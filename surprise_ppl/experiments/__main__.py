from surprise_ppl.experiments.cli import main

raise SystemExit(main())
