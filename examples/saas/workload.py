"""A month in the life of the application. It is not told whether `db` is one server or three."""

from datetime import date, timedelta

COMPANIES = {"Acme": "DE", "Birch": "SE", "Cobalt": "US", "Dune": "DE", "Elm": "US", "Fjord": "SE"}
JANUARY = date(2025, 1, 1)


async def ids(db, sql):
    """A dict from the first column of a query to its second."""
    return dict(await db.fetch(sql))


async def organizations(db):
    return await ids(db, "SELECT slug, id FROM organizations ORDER BY slug")


async def load(db):
    await db.run(
        """INSERT INTO plans (code, seat_price, max_projects)
           VALUES ('free', 0, 2), ('team', 8.5, 10), ('business', 19, NULL)"""
    )
    countries = [("DE", "Germany", 19), ("SE", "Sweden", 25), ("US", "United States", 0)]
    await db.executemany("INSERT INTO countries VALUES ($1, $2, $3 / 100.0)", countries)
    await db.executemany(
        "INSERT INTO organizations (slug, name, country) VALUES (slugify($1), $1, $2)",
        COMPANIES.items(),
    )
    await db.run(
        """INSERT INTO subscriptions (organization_id, plan_id, started)
           SELECT o.id, p.id, $1 FROM organizations o
           JOIN plans p ON p.code = CASE o.country WHEN 'US' THEN 'business' ELSE 'team' END""",
        JANUARY,
    )
    known = await organizations(db)
    people = [
        (organization, f"user{n}@{slug}.example", f"User {n} of {slug}")
        for size, (slug, organization) in enumerate(known.items(), start=3)
        for n in range(size)
    ]
    await db.copy("users", ["organization_id", "email", "name"], people)
    await db.run(
        """INSERT INTO projects (organization_id, name)
           SELECT id, name || ' ' || topic FROM organizations, unnest($1::text[]) topic""",
        ["website", "app"],
    )
    await db.run(
        """INSERT INTO tasks (project_id, assignee_id, title, state, due)
           SELECT p.id, u.id, format('%s the %s for %s', verb, p.name, u.name),
                  (enum_range(NULL::task_state))[1 + (n + length(p.name)) % 3], $1::date + n::int
           FROM projects p JOIN users u USING (organization_id),
                unnest(ARRAY['Design', 'Test']) WITH ORDINALITY AS v(verb, n)""",
        JANUARY,
    )
    events = [
        (organization, JANUARY + timedelta(n % 59), ("view", "edit", "export")[n % 3], n * 7 % 400)
        for size, organization in enumerate(known.values(), start=1)
        for n in range(size * 100)
    ]
    await db.copy("events", ["organization_id", "day", "kind", "millis"], events)


async def sign_up(db):
    async def register(company, email):
        async with db.transaction():
            organization = await db.fetchval(
                """INSERT INTO organizations (slug, name, country) VALUES (slugify($1), $1, 'SE')
                   RETURNING id""",
                company,
            )
            user = await db.fetchval(
                """INSERT INTO users (organization_id, email, name, role)
                   VALUES ($1, $2, $3, 'owner') RETURNING id, role, created_at""",
                *(organization, email, f"Owner of {company}"),
            )
            await db.run(
                """INSERT INTO subscriptions (organization_id, plan_id, started)
                   VALUES ($1, (SELECT id FROM plans WHERE code = 'free'), $2)""",
                *(organization, JANUARY),
            )
            await db.run("SELECT create_project($1, 'First steps') AS id", organization)
            return await db.fetchval(
                "INSERT INTO sessions (user_id, address) VALUES ($1, '192.0.2.7') RETURNING id",
                user,
            )

    session = await register("Gale & Co", "ada@gale.example")
    for company in ("Heath", "Iris"):
        with db.failing("23505"):
            await register(company, "ADA@gale.example")
    with db.failing("23505"):
        await register("ACME", "new@acme.example")
    with db.failing("23514"):
        await register("Heath", "no address")
    await db.fetch(
        """SELECT u.email, o.slug FROM sessions s
           JOIN users u ON u.id = s.user_id JOIN organizations o ON o.id = u.organization_id
           WHERE s.id = $1 AND s.expires_at > now()""",
        session,
    )
    gale = (await organizations(db))["gale-co"]
    await db.run("SELECT create_project($1, 'Second steps') AS id", gale)
    with db.failing("P0001"):
        await db.run("SELECT create_project($1, 'Third steps') AS id", gale)


async def save_objects(db):
    """An ORM writes every column back, the keys included."""
    find = "SELECT id, organization_id, email, name, role FROM users WHERE lower(email) = lower($1)"
    save = """UPDATE users SET organization_id = $2, email = $3, name = $4, role = $5
              WHERE users.id = $1 RETURNING updated_at"""
    [(user, organization, email, name, _)] = await db.fetch(find, "User0@acme.example")
    await db.run(save, user, organization, email, name, "owner")
    await db.run(save, user, organization, "bo@acme.example", "Bo", "owner")
    with db.failing("23505"):
        await db.run(save, user, organization, "user1@birch.example", "Bo", "owner")
    with db.failing("23502"):
        await db.run(save, user, organization, email, None, "owner")
    with db.failing("23505"):
        await db.run("UPDATE users SET role = 'owner' WHERE email = 'user1@acme.example'")
    await db.run(
        "UPDATE organizations SET id = $1, slug = $2, settings = settings || $3 WHERE id = $1",
        *(organization, "acme", '{"theme": "dark"}'),
    )
    await db.fetch(
        """SELECT p.name, t.title FROM (SELECT * FROM projects ORDER BY name LIMIT 3 OFFSET 1) p
           LEFT JOIN tasks t ON t.project_id = p.id ORDER BY p.name, t.title"""
    )


async def upsert(db):
    known = await organizations(db)
    invite = """INSERT INTO users (organization_id, email, name, role) VALUES ($1, $2, $3, 'guest')
                ON CONFLICT (lower(email)) DO UPDATE SET name = excluded.name RETURNING id, role"""
    for slug in ("acme", "birch", "cobalt"):
        user = await db.fetchval(invite, known[slug], "cy@guest.example", f"Cy, asked by {slug}")
        await db.run(
            """INSERT INTO preferences VALUES ($1, jsonb_build_object($2::text, true))
               ON CONFLICT (user_id) DO UPDATE SET choices = preferences.choices || excluded.choices
               RETURNING choices""",
            *(user, slug),
        )
    await db.executemany(
        """INSERT INTO labels (organization_id, name, color) VALUES ($1, $2, $3)
           ON CONFLICT (organization_id, name) DO UPDATE SET color = excluded.color""",
        [(id_, "urgent", color) for color in ("orange", "red") for id_ in known.values()],
    )
    for _ in range(2):
        await db.run(
            """INSERT INTO task_labels
               SELECT t.id, l.id FROM tasks t
               JOIN projects p ON p.id = t.project_id JOIN labels l USING (organization_id)
               WHERE t.state = 'open' ON CONFLICT DO NOTHING"""
        )


async def serve_requests(db):
    """Row-level security confines each request to its organization."""
    known = await organizations(db)
    for slug, other in (("birch", "cobalt"), ("cobalt", "dune")):
        async with db.transaction():
            await db.run("SET LOCAL ROLE member")
            await db.run(
                """SELECT set_config('app.organization', $1, true) AS organization_id,
                          set_config('app.user', $2, true)""",
                *(str(known[slug]), f"user0@{slug}.example"),
            )
            await db.fetch("SELECT name, open_tasks FROM projects ORDER BY name")
            project = await db.fetchval(
                "INSERT INTO projects (name) VALUES ('Launch') RETURNING id"
            )
            add = (
                "INSERT INTO tasks (project_id, parent_id, title) VALUES ($1, $2, $3) RETURNING id"
            )
            task = await db.fetchval(add, project, None, f"Launch {slug}")
            await db.executemany(add, [(project, task, f"Step {n} of {slug}") for n in range(3)])
            await db.run("INSERT INTO comments (task_id, body) VALUES ($1, 'On it.')", task)
            await db.run("UPDATE tasks SET state = 'done' WHERE state = 'doing'")
            join = "INSERT INTO users (organization_id, email, name) VALUES ($1, $2, 'Di')"
            with db.failing("42501"):
                async with db.transaction():
                    await db.run(join, known[other], "di@new.example")
            with db.failing("23505"):  # though the policy hides the user who has that address
                async with db.transaction():
                    await db.run(join, known[slug], f"user0@{other}.example")
            await db.fetch("SELECT state, count(*) FROM tasks GROUP BY state ORDER BY state")


async def collaborate(db):
    await db.run(
        """WITH team AS (
               INSERT INTO teams (organization_id, name) SELECT id, 'Everyone' FROM organizations
               RETURNING id, organization_id)
           INSERT INTO team_members
           SELECT team.id, users.id FROM team JOIN users USING (organization_id)"""
    )
    tasks = await db.fetch("SELECT id, assignee_id, title FROM tasks ORDER BY title")
    remarks = [(task, user, f"About: {title}") for task, user, title in tasks[::3]]
    await db.copy("comments", ["task_id", "author_id", "body"], remarks)
    comments = await db.fetch("SELECT id FROM comments ORDER BY body, id LIMIT 20")
    await db.executemany(
        "INSERT INTO attachments (comment_id, filename, bytes) VALUES ($1, $2, $3)",
        [(comment, f"sketch{n}.png", 1000 * n) for n, (comment,) in enumerate(comments)],
    )
    with db.failing("23503"):
        await db.run("INSERT INTO comments (task_id, body) VALUES (-1, 'Hello?')")
    await db.run(
        """UPDATE tasks SET project_id = (SELECT id FROM projects WHERE name = 'Elm app')
           WHERE title LIKE 'Test the Elm website%'"""
    )


async def hand_over_a_domain(db):
    """The row moves to another organization, and so to another shard."""
    known = await organizations(db)
    claim = "INSERT INTO domains (organization_id, host) VALUES ($1, 'shop.example') RETURNING id"
    first, second = [await db.fetchval(claim, known[slug]) for slug in ("acme", "birch")]
    await db.run("UPDATE domains SET verified = true WHERE id = $1", first)
    with db.failing("23505"):
        await db.run("UPDATE domains SET verified = true WHERE id = $1", second)
    await db.run(
        "UPDATE domains SET organization_id = $1 WHERE id = $2 RETURNING host, verified",
        *(known["cobalt"], first),
    )


async def bill(db):
    await db.run("UPDATE plans SET seat_price = seat_price + 1 WHERE code <> 'free'")
    await db.run(
        """WITH due AS (
               SELECT o.id, o.slug, p.code, p.seat_price FROM organizations o
               JOIN subscriptions s ON s.organization_id = o.id AND s.ended IS NULL
               JOIN plans p ON p.id = s.plan_id WHERE p.seat_price > 0),
           invoice AS (
               INSERT INTO invoices (organization_id, number, month)
               SELECT id, to_char($1::date, 'YYMM-') || row_number() OVER (ORDER BY slug), $1
               FROM due RETURNING id, organization_id)
           INSERT INTO invoice_lines (invoice_id, description, quantity, unit_price)
           SELECT invoice.id, code || ' plan', seats(due.id), seat_price
           FROM invoice JOIN due ON due.id = invoice.organization_id""",
        JANUARY,
    )
    # A payment provider may deliver one notification several times.
    for number, reference in (("2501-1", "pay_1"), ("2501-2", "pay_2"), ("2501-3", "pay_1")):
        await db.run(
            """INSERT INTO payments (invoice_id, reference, amount)
               SELECT id, $2, amount_due(id) FROM invoices WHERE number = $1
               ON CONFLICT (reference) DO NOTHING RETURNING amount""",
            *(number, reference),
        )
    for until in (date(2025, 1, 20), date(2025, 2, 20)):
        await db.run(
            """MERGE INTO monthly_usage m
               USING (SELECT organization_id, date_trunc('month', day)::date AS month, count(*)
                      FROM events WHERE day < $1 GROUP BY 1, 2) e
               ON m.organization_id = e.organization_id AND m.month = e.month
               WHEN MATCHED AND m.events <> e.count THEN UPDATE SET events = e.count
               WHEN NOT MATCHED THEN INSERT VALUES (e.organization_id, e.month, e.count)""",
            until,
        )


async def work_off_jobs(db):
    await db.run(
        """INSERT INTO jobs (organization_id, kind, payload, priority)
           SELECT organization_id, 'remind', jsonb_build_object('invoice', number),
                  rank() OVER (ORDER BY amount_due(id), number)
           FROM invoices WHERE amount_due(id) > 0"""
    )
    claim = """UPDATE jobs SET worker = $1 WHERE id = (
                   SELECT id FROM jobs WHERE worker IS NULL AND run_at <= now()
                   ORDER BY priority DESC LIMIT 1 FOR UPDATE SKIP LOCKED)
               RETURNING id, payload"""
    async with db.transaction(), db.another() as colleague:
        job = await db.fetchval(claim, "first")
        await colleague.fetchval(claim, "second")  # skips the job that is still locked
        await db.run("DELETE FROM jobs WHERE id = $1", job)


async def clean_up(db):
    known = await organizations(db)
    await db.run("DELETE FROM users WHERE email = 'user1@dune.example'")
    await db.run("DELETE FROM projects WHERE name LIKE '% app' AND open_tasks < 6")
    await db.fetch(
        """WITH old AS (DELETE FROM events WHERE day < $1 RETURNING kind)
           SELECT kind, count(*) FROM old GROUP BY kind ORDER BY kind""",
        date(2025, 1, 8),
    )
    close = "DELETE FROM organizations WHERE id = $1"
    async with db.transaction():
        await db.run(close, known["gale-co"])
        with db.failing("23503"):
            async with db.transaction():
                await db.run(close, known["fjord"])
        await db.run("DELETE FROM invoices WHERE organization_id = $1", known["fjord"])
        await db.run(close, known["fjord"])


async def dashboard(db):
    for report in (
        "SELECT * FROM project_progress ORDER BY done DESC, slug, name LIMIT 5",
        """SELECT o.slug, seats(o.id), with_vat(amount_due(i.id), o.country) AS owed
           FROM organizations o JOIN invoices i ON i.organization_id = o.id ORDER BY owed, slug""",
        """SELECT date_trunc('week', day)::date AS week, count(DISTINCT organization_id),
                  percentile_cont(0.95) WITHIN GROUP (ORDER BY millis) AS p95,
                  sum(count(*)) OVER (ORDER BY date_trunc('week', day)::date) AS so_far
           FROM events GROUP BY 1 ORDER BY 1""",
        """SELECT u.email, count(*) AS open, rank() OVER (ORDER BY count(*) DESC)
           FROM users u JOIN tasks t ON t.assignee_id = u.id
           WHERE t.state <> 'done' AND NOT EXISTS (SELECT FROM comments WHERE task_id = t.id)
           GROUP BY u.id ORDER BY open DESC, u.email LIMIT 5""",
        """WITH RECURSIVE tree AS (
               SELECT id, title AS path FROM tasks WHERE words @@ to_tsquery('english', 'launch')
               UNION ALL
               SELECT t.id, path || ' > ' || title FROM tasks t JOIN tree ON t.parent_id = tree.id)
           SELECT path FROM tree ORDER BY path""",
        """SELECT o.slug, (SELECT json_agg(name ORDER BY name) FROM projects
                           WHERE organization_id = o.id) AS projects, last.action
           FROM organizations o, LATERAL (SELECT action FROM audit_log WHERE organization_id = o.id
                                          ORDER BY id DESC LIMIT 1) last
           ORDER BY o.slug""",
    ):
        await db.fetch(report)
    async with db.transaction():
        await db.run("SET LOCAL ROLE analyst")
        await db.fetch("SELECT country, sum(net) FROM revenue GROUP BY ROLLUP (1) ORDER BY 1")
        with db.failing("42501"):
            async with db.transaction():
                await db.fetch("SELECT count(*) FROM invoices")


STEPS = [
    load,
    sign_up,
    save_objects,
    upsert,
    serve_requests,
    collaborate,
    hand_over_a_domain,
    bill,
    work_off_jobs,
    clean_up,
    dashboard,
]
