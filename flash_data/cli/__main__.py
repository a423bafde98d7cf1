import sys

from flash_data.cli.main import main

sys.exit(main())
