#!/bin/sh
# expect_caught.sh PROGRAM MESSAGE passes if the program's first test fails with the message.
if output=$("$1" 'batches_arrive_before*' 2>&1); then
    echo "The fault was not caught."
    exit 1
fi
echo "$output"
echo "$output" | grep -q "$2"
