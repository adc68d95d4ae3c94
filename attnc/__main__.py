from attnc.cli import main

# A worker process imports this module again.
if __name__ == "__main__":
    main()
