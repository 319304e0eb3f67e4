from nanogpt_gpu.cli import main

raise SystemExit(main())
