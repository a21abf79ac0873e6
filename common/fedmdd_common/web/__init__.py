"""What the dashboard and the console share: login, request checks, static files and serving."""
