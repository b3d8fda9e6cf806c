from splatting.cli import app

app()
