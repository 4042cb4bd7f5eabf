CREATE TABLE outbox_dead_events (
	id BIGINT NOT NULL, 
	lane BIGINT NOT NULL, 
	event_id VARCHAR(255) NOT NULL, 
	event_type VARCHAR(255) NOT NULL, 
	event_key VARCHAR(255), 
	tenant VARCHAR(255), 
	payload TEXT NOT NULL, 
	headers TEXT, 
	created_ms BIGINT NOT NULL, 
	died_ms BIGINT NOT NULL, 
	error TEXT NOT NULL, 
	CONSTRAINT pk_outbox_dead_events PRIMARY KEY (id, event_id)
);
INSERT INTO "outbox_dead_events" VALUES(2,2238838817863543973,'lost','order.lost','b','acme','"dead"',NULL,1798719117433,1798719117482,'Undeliverable: no queue');
CREATE TABLE outbox_events (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	lane BIGINT NOT NULL, 
	event_id VARCHAR(255) NOT NULL, 
	event_type VARCHAR(255) NOT NULL, 
	event_key VARCHAR(255), 
	tenant VARCHAR(255), 
	payload TEXT NOT NULL, 
	headers TEXT, 
	created_ms BIGINT NOT NULL, 
	attempts INTEGER NOT NULL, 
	retry_ms BIGINT, 
	last_error TEXT
);
INSERT INTO "outbox_events" VALUES(3,7299139317422481125,'stuck','order.stuck','a',NULL,'"first"',NULL,1798719117433,1,1798719177484,'Refused: queue is full');
INSERT INTO "outbox_events" VALUES(4,7299139317422481125,'behind','order.paid','a','acme','{"é":"😀"}',NULL,1798719117433,0,NULL,NULL);
INSERT INTO "outbox_events" VALUES(5,5602837105774868249,'bare','order.created',NULL,NULL,'"no key"',NULL,1798719117513,0,NULL,NULL);
CREATE TABLE outbox_relays (
	id VARCHAR(32) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	expires_ms BIGINT NOT NULL, 
	CONSTRAINT pk_outbox_relays PRIMARY KEY (id)
);
CREATE TABLE outbox_shards (
	shard INTEGER NOT NULL, 
	relay_id VARCHAR(32), 
	CONSTRAINT pk_outbox_shards PRIMARY KEY (shard)
);
INSERT INTO "outbox_shards" VALUES(0,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(1,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(2,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(3,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(4,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(5,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(6,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(7,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(8,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(9,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(10,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(11,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(12,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(13,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(14,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(15,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(16,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(17,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(18,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(19,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(20,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(21,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(22,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(23,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(24,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(25,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(26,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(27,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(28,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(29,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(30,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(31,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(32,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(33,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(34,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(35,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(36,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(37,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(38,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(39,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(40,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(41,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(42,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(43,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(44,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(45,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(46,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(47,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(48,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(49,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(50,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(51,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(52,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(53,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(54,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(55,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(56,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(57,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(58,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(59,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(60,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(61,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(62,'62e759b6feb540cfb3941bec7b517762');
INSERT INTO "outbox_shards" VALUES(63,'62e759b6feb540cfb3941bec7b517762');
CREATE TABLE processed_events (
	fingerprint VARCHAR(32) NOT NULL, 
	subscriber VARCHAR(255) NOT NULL, 
	tenant VARCHAR(255), 
	event_id VARCHAR(255) NOT NULL, 
	processed_ms BIGINT NOT NULL, 
	CONSTRAINT pk_processed_events PRIMARY KEY (fingerprint)
);
INSERT INTO "processed_events" VALUES('5bbcf7c232a1bc4420f5e7267eb17adb','mail','acme','done',1798719117514);
CREATE TABLE started_events (
	fingerprint VARCHAR(32) NOT NULL, 
	subscriber VARCHAR(255) NOT NULL, 
	tenant VARCHAR(255), 
	event_id VARCHAR(255) NOT NULL, 
	starts INTEGER NOT NULL, 
	started_ms BIGINT NOT NULL, 
	CONSTRAINT pk_started_events PRIMARY KEY (fingerprint)
);
INSERT INTO "started_events" VALUES('9a12b5ecaea44428efaf9cbf4e1b7b7d','mail',NULL,'begun',1,1798719117515);
CREATE INDEX ix_outbox_events_lane ON outbox_events (lane, id);
CREATE INDEX ix_processed_events_age ON processed_events (subscriber, processed_ms);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox_events',5);
