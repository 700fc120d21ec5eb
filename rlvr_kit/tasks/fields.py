"""Extract facts about a person from a few sentences into JSON."""

from random import Random

from rlvr_kit.tasks.words import CITIES, JOBS, NAMES, Problem


def draw(rng: Random, difficulty: int) -> Problem:
    """There is one field more than the difficulty. The last two are a date and an amount, to be converted."""
    name, age, city, job = rng.choice(NAMES), rng.randint(18, 79), rng.choice(CITIES), rng.choice(JOBS)
    year, day, salary = rng.randint(2015, 2025), rng.randint(1, 28), rng.randrange(1000, 9000, 50)
    month, month_name = rng.choice([(1, "January"), (3, "March"), (6, "June"), (10, "October")])
    facts = [
        ("age", age, f"is {age} years old"),
        ("city", city, f"lives in {city}"),
        ("job", job, f"works as {'an' if job[0] in 'aeiou' else 'a'} {job}"),
        ("started", f"{year}-{month:02}-{day:02}", f"started on {day} {month_name} {year}"),
        ("salary", salary, f"earns ${salary:,}"),
    ][:difficulty]
    reference = {"name": name} | {key: value for key, value, _ in facts}
    story = " and ".join(clause for *_, clause in rng.sample(facts, len(facts)))
    keys = ", ".join(f'"{key}"' for key in reference)
    return [name, age, reference.get("city")], f"{name} {story}.\nExtract {keys}.", reference
