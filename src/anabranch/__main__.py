from anabranch.cli.app import main

main()
