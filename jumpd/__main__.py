from jumpd.cli import main

main()
