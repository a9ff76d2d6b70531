from claimcheck.cli.main import main

main()
