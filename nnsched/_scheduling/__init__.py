"""Who runs next: a synchronous state machine. Events and the time go in, and commands come out."""
