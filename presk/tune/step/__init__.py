"""A budget on one update of training: ‖θ̂′ − θ′‖ / ‖θ′ − θ‖, with θ′ the exact step."""
