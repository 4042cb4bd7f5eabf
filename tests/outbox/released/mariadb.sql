CREATE TABLE `outbox_dead_events` (
  `id` bigint(20) NOT NULL,
  `lane` bigint(20) NOT NULL,
  `event_id` varchar(255) NOT NULL,
  `event_type` varchar(255) NOT NULL,
  `event_key` varchar(255) DEFAULT NULL,
  `tenant` varchar(255) DEFAULT NULL,
  `payload` longtext NOT NULL,
  `headers` text DEFAULT NULL,
  `created_ms` bigint(20) NOT NULL,
  `died_ms` bigint(20) NOT NULL,
  `error` text NOT NULL,
  PRIMARY KEY (`id`,`event_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `outbox_dead_events` VALUES (2,2238838817863543973,'lost','order.lost','b','acme','\"dead\"',NULL,1798719120910,1798719121004,'Undeliverable: no queue');
CREATE TABLE `outbox_events` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `lane` bigint(20) NOT NULL,
  `event_id` varchar(255) NOT NULL,
  `event_type` varchar(255) NOT NULL,
  `event_key` varchar(255) DEFAULT NULL,
  `tenant` varchar(255) DEFAULT NULL,
  `payload` longtext NOT NULL,
  `headers` text DEFAULT NULL,
  `created_ms` bigint(20) NOT NULL,
  `attempts` int(11) NOT NULL,
  `retry_ms` bigint(20) DEFAULT NULL,
  `last_error` text DEFAULT NULL,
  PRIMARY KEY (`id`),
  KEY `ix_outbox_events_lane` (`lane`,`id`)
) ENGINE=InnoDB AUTO_INCREMENT=6 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `outbox_events` VALUES (3,7299139317422481125,'stuck','order.stuck','a',NULL,'\"first\"',NULL,1798719120910,1,1798719181028,'Refused: queue is full');
INSERT INTO `outbox_events` VALUES (4,7299139317422481125,'behind','order.paid','a','acme','{\"é\":\"😀\"}',NULL,1798719120911,0,NULL,NULL);
INSERT INTO `outbox_events` VALUES (5,5602837105774868249,'bare','order.created',NULL,NULL,'\"no key\"',NULL,1798719121067,0,NULL,NULL);
CREATE TABLE `outbox_relays` (
  `id` varchar(32) NOT NULL,
  `name` varchar(255) NOT NULL,
  `expires_ms` bigint(20) NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
CREATE TABLE `outbox_shards` (
  `shard` int(11) NOT NULL,
  `relay_id` varchar(32) DEFAULT NULL,
  PRIMARY KEY (`shard`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `outbox_shards` VALUES (0,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (1,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (2,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (3,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (4,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (5,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (6,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (7,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (8,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (9,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (10,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (11,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (12,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (13,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (14,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (15,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (16,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (17,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (18,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (19,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (20,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (21,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (22,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (23,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (24,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (25,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (26,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (27,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (28,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (29,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (30,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (31,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (32,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (33,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (34,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (35,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (36,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (37,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (38,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (39,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (40,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (41,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (42,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (43,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (44,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (45,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (46,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (47,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (48,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (49,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (50,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (51,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (52,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (53,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (54,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (55,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (56,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (57,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (58,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (59,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (60,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (61,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (62,'fac0d35acc934aaaa26cb285e6cc9600');
INSERT INTO `outbox_shards` VALUES (63,'fac0d35acc934aaaa26cb285e6cc9600');
CREATE TABLE `processed_events` (
  `fingerprint` varchar(32) NOT NULL,
  `subscriber` varchar(255) NOT NULL,
  `tenant` varchar(255) DEFAULT NULL,
  `event_id` varchar(255) NOT NULL,
  `processed_ms` bigint(20) NOT NULL,
  PRIMARY KEY (`fingerprint`),
  KEY `ix_processed_events_age` (`subscriber`,`processed_ms`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `processed_events` VALUES ('5bbcf7c232a1bc4420f5e7267eb17adb','mail','acme','done',1798719121068);
CREATE TABLE `started_events` (
  `fingerprint` varchar(32) NOT NULL,
  `subscriber` varchar(255) NOT NULL,
  `tenant` varchar(255) DEFAULT NULL,
  `event_id` varchar(255) NOT NULL,
  `starts` int(11) NOT NULL,
  `started_ms` bigint(20) NOT NULL,
  PRIMARY KEY (`fingerprint`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
INSERT INTO `started_events` VALUES ('9a12b5ecaea44428efaf9cbf4e1b7b7d','mail',NULL,'begun',1,1798719121074);
