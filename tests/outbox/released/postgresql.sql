CREATE TABLE public.outbox_dead_events (
    id bigint NOT NULL,
    lane bigint NOT NULL,
    event_id character varying(255) NOT NULL,
    event_type character varying(255) NOT NULL,
    event_key character varying(255),
    tenant character varying(255),
    payload text NOT NULL,
    headers text,
    created_ms bigint NOT NULL,
    died_ms bigint NOT NULL,
    error text NOT NULL
);
CREATE TABLE public.outbox_events (
    id bigint NOT NULL,
    lane bigint NOT NULL,
    event_id character varying(255) NOT NULL,
    event_type character varying(255) NOT NULL,
    event_key character varying(255),
    tenant character varying(255),
    payload text NOT NULL,
    headers text,
    created_ms bigint NOT NULL,
    attempts integer NOT NULL,
    retry_ms bigint,
    last_error text
);
CREATE SEQUENCE public.outbox_events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.outbox_events_id_seq OWNED BY public.outbox_events.id;
CREATE TABLE public.outbox_relays (
    id character varying(32) NOT NULL,
    name character varying(255) NOT NULL,
    expires_ms bigint NOT NULL
);
CREATE TABLE public.outbox_shards (
    shard integer NOT NULL,
    relay_id character varying(32)
);
CREATE TABLE public.processed_events (
    fingerprint character varying(32) NOT NULL,
    subscriber character varying(255) NOT NULL,
    tenant character varying(255),
    event_id character varying(255) NOT NULL,
    processed_ms bigint NOT NULL
);
CREATE TABLE public.started_events (
    fingerprint character varying(32) NOT NULL,
    subscriber character varying(255) NOT NULL,
    tenant character varying(255),
    event_id character varying(255) NOT NULL,
    starts integer NOT NULL,
    started_ms bigint NOT NULL
);
ALTER TABLE ONLY public.outbox_events ALTER COLUMN id SET DEFAULT nextval('public.outbox_events_id_seq'::regclass);
INSERT INTO public.outbox_dead_events VALUES (2, 2238838817863543973, 'lost', 'order.lost', 'b', 'acme', '"dead"', NULL, 1798719119120, 1798719119209, 'Undeliverable: no queue');
INSERT INTO public.outbox_events VALUES (4, 7299139317422481125, 'behind', 'order.paid', 'a', 'acme', '{"é":"😀"}', NULL, 1798719119128, 0, NULL, NULL);
INSERT INTO public.outbox_events VALUES (3, 7299139317422481125, 'stuck', 'order.stuck', 'a', NULL, '"first"', NULL, 1798719119124, 1, 1798719179221, 'Refused: queue is full');
INSERT INTO public.outbox_events VALUES (5, 5602837105774868249, 'bare', 'order.created', NULL, NULL, '"no key"', NULL, 1798719119236, 0, NULL, NULL);
INSERT INTO public.outbox_shards VALUES (0, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (1, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (2, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (3, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (4, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (5, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (6, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (7, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (8, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (9, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (10, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (11, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (12, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (13, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (14, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (15, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (16, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (17, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (18, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (19, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (20, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (21, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (22, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (23, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (24, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (25, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (26, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (27, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (28, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (29, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (30, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (31, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (32, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (33, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (34, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (35, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (36, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (37, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (38, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (39, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (40, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (41, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (42, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (43, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (44, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (45, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (46, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (47, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (48, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (49, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (50, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (51, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (52, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (53, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (54, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (55, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (56, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (57, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (58, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (59, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (60, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (61, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (62, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.outbox_shards VALUES (63, '487dd12532154f1c9913d19db2d4497d');
INSERT INTO public.processed_events VALUES ('5bbcf7c232a1bc4420f5e7267eb17adb', 'mail', 'acme', 'done', 1798719119238);
INSERT INTO public.started_events VALUES ('9a12b5ecaea44428efaf9cbf4e1b7b7d', 'mail', NULL, 'begun', 1, 1798719119241);
SELECT pg_catalog.setval('public.outbox_events_id_seq', 5, true);
ALTER TABLE ONLY public.outbox_dead_events
    ADD CONSTRAINT pk_outbox_dead_events PRIMARY KEY (id, event_id);
ALTER TABLE ONLY public.outbox_events
    ADD CONSTRAINT pk_outbox_events PRIMARY KEY (id);
ALTER TABLE ONLY public.outbox_relays
    ADD CONSTRAINT pk_outbox_relays PRIMARY KEY (id);
ALTER TABLE ONLY public.outbox_shards
    ADD CONSTRAINT pk_outbox_shards PRIMARY KEY (shard);
ALTER TABLE ONLY public.processed_events
    ADD CONSTRAINT pk_processed_events PRIMARY KEY (fingerprint);
ALTER TABLE ONLY public.started_events
    ADD CONSTRAINT pk_started_events PRIMARY KEY (fingerprint);
CREATE INDEX ix_outbox_events_lane ON public.outbox_events USING btree (lane, id);
CREATE INDEX ix_processed_events_age ON public.processed_events USING btree (subscriber, processed_ms);
