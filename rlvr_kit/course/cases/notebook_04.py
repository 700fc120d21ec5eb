"""Cases for the exercises of notebook 04."""

from rlvr_kit.course import Case

ADA = {"name": "Ada", "total": 1250}
BOOK = {"name": "book", "arguments": {"city": "Seoul", "nights": 1}}
PAY = {"name": "pay", "arguments": {}}

EXERCISES = {
    "4.1": [
        Case((ADA, ADA), 1.0, "Every field is right, and none is invented."),
        Case(({"name": "Ada", "total": 125}, ADA), 0.5, "One of the two fields is right."),
        Case(({"name": "Ada"}, ADA), 0.5, "A missing field is a wrong one, or leaving out would pay."),
        Case(({**ADA, "name": ["Ada", "Bob"]}, ADA), 0.5, "A list of guesses is not the value. Use ==."),
        Case(({**ADA, "card": "4111"}, ADA), 2 / 3, "An invented field must cost: count the keys of both."),
        Case(({"name": "Ada", "card": "4111"}, ADA), 1 / 3, "One is right, one is missing, one is invented."),
    ],
    "4.2": [
        Case(([BOOK], [BOOK]), True, "This is exactly the wanted call."),
        Case(([PAY, BOOK], [BOOK, PAY]), True, "The order of the calls does not matter."),
        Case(([], [BOOK]), False, "The wanted call was not made."),
        Case(([BOOK, PAY], [BOOK]), False, "Nobody asked for that payment."),
        Case(
            ([BOOK, BOOK, PAY], [BOOK, PAY, PAY]),
            False,
            "That books two rooms. Count how often each is made.",
        ),
        Case(
            ([{"name": "book", "arguments": {"nights": 1, "city": "Seoul"}}], [BOOK]),
            True,
            "The order of the arguments does not matter. json.dumps takes sort_keys=True.",
        ),
        Case(
            ([{"name": "book", "arguments": {"city": "Seoul", "nights": True}}], [BOOK]),
            False,
            "In Python True == 1. As JSON text, they differ.",
        ),
    ],
}
