from rotex_cli.cli.main import main

main()
