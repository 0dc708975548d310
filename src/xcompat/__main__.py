from xcompat.cli.app import main

main()
