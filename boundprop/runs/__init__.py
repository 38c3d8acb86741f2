"""Long runs over a data set: streamed in chunks, written as they finish, resumed and spread out."""
