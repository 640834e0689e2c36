from scalemark.cli.app import main

main()
